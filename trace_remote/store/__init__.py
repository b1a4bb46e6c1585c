"""The schema, and labelled datasets to and from netCDF."""
