learning_rate: {loguniform: [0.002, 0.03]}
weight_decay: {loguniform: [0.1, 5.0]}
dropout_prob: {uniform: [0.1, 0.7]}
user_dropout: {uniform: [0.0, 0.5]}
train_batch_size: [800, 1600]
