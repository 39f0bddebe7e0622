embedding_size: 50
dropout_prob: 0.2
negatives: 128
loss_type: CE
learning_rate: 0.001
weight_decay: 0.9
