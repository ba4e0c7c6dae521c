"""The layouts that sets of images come in: class folders, tables of files, and the classic array formats."""
