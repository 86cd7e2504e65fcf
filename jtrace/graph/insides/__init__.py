"""Finding a traced network's feature maps, ReLUs, biases and weight matrices."""
