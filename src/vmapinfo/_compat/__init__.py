"""The private names of torch and tensordict, and the shared walkers built on them."""
