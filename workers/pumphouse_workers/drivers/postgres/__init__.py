"""What the PostgreSQL source and sink share."""
