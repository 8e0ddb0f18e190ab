"""From logits to tokens: the options of each row on the host, and the sampler on the device."""
