"""A trained model with its encoder: predict, evaluate, save, load, exchange."""
