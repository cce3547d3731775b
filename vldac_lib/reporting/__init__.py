"""Reports and tables from run directories. No torch here."""
