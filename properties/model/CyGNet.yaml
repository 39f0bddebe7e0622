MAX_ITEM_LIST_LENGTH: 30    # limits only the training sequences; the copy branch reads the whole history
embedding_size: 64
alpha: 0.8                  # weight of the copy branch
negatives: 128
loss_type: BCE
learning_rate: 0.01
weight_decay: 0.5
