embedding_size: 64
slot_size: 16
hidden_size: 96
dropout_prob: 0.5
negatives: 128
clip_grad_norm: {max_norm: 2}
loss_type: CE
epochs: 60  # the best trial of the search was still improving at epoch 30
learning_rate: 0.02
weight_decay: 0.0
