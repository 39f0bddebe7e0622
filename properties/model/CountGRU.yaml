embedding_size: 48
hidden_size: 48
dropout_prob: 0.35
negatives: 128
loss_type: CE
learning_rate: 0.024
weight_decay: 0.3
