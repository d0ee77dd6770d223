"""The eager join functions, their plans, and the rules that graphs share with them."""
