"""Opens saved weights as a counted tree, without the code that made them."""
