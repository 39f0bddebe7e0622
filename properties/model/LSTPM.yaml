embedding_size: 64
hidden_size: 64
dropout_prob: 0.35
clip_grad_norm: {max_norm: 5}
negatives: 128
loss_type: CE
train_batch_size: 800
learning_rate: 0.01
weight_decay: 0.1
