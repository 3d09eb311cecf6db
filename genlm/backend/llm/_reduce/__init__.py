"""Turns logits into answers, on the device that holds them."""
