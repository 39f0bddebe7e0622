learning_rate: {loguniform: [0.0002, 0.005]}
weight_decay: {loguniform: [0.01, 0.5]}
