"""The families of text models, one to a file."""
