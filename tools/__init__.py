"""These modules write the generated files. Run them with `make generated`."""
