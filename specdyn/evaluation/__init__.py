"""Models, images, accuracy, and paired comparisons of a model with its variants."""
