"""Datasets that are stored as a directory of image files.

`readers.read_directory` is the entry point. Each stage consumes the result of the previous one:

1. `listing` lists the files, and excludes masks and duplicated directories.
2. `layouts` derives splits and labels from directory names, with one reader per layout.
3. `label_tables` parses the tables that refer to the images.
4. `labeling` combines labels from directories, tables and file names.
5. `image_datasets` validates the result and builds the `Dataset`.
"""
