"""The schema `pumphouse` in a PostgreSQL sink, or in another sink's `store`."""
