"""The op set on the native ops."""
