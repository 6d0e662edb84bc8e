"""From messages to the text and the tokens that a model sees, by way of its chat template."""
