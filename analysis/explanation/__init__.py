"""What drives a model: the importance, effect and contribution of each input column."""
