MAX_ITEM_LIST_LENGTH: 20
embedding_size: 32
decay_per_day: 0.1
decay_per_km: 0.9
negatives: 128
loss_type: CE
epochs: 60  # the best trial of the search was still improving at epoch 30
learning_rate: 0.006
weight_decay: 0.0333
