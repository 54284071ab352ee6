"""What changes a table's columns or rows between the source and a sink."""
