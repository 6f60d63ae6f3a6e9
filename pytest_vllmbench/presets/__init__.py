"""The preset schema, its layers, importers and lint."""
