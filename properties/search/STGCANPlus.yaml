learning_rate: {loguniform: [0.002, 0.02]}
weight_decay: {loguniform: [0.02, 1.0]}
dropout_prob: {uniform: [0.1, 0.8]}
user_dropout: {uniform: [0.0, 0.6]}
hidden_size: [16, 32, 64]
