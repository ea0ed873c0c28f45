"""What Pillow's readers get wrong or leave to the caller, one module for each format."""
