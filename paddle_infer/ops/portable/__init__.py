"""The op set on stock Paddle ops: correct on any device, and the oracle of the native ops."""
