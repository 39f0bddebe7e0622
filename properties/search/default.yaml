# The search space of every model that has no file of its own in this directory.
learning_rate: {loguniform: [0.0005, 0.1]}
weight_decay: [0.0, 0.0001, 0.01, 0.1, 0.5, 1.0]
