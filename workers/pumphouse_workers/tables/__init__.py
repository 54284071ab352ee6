"""What every sink that keeps tables shares."""
