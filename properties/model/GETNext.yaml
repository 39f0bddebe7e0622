MAX_ITEM_LIST_LENGTH: 50
embedding_size: 48      # size of the user and venue embeddings
context_size: 16        # size of the time-of-day and category embeddings
inner_size: 128
n_layers: 2
dropout_prob: 0.15
negatives: 128
loss_type: CE
epochs: 60  # the best trial of the search was still improving at epoch 30
stopping_step: 5  # validation stays at the popularity baseline for several epochs before it improves
# With the search's learning_rate of 0.004 and without the next two settings, the model does not exceed the
# popularity baseline on unfiltered data.
train_batch_size: 800
clip_grad_norm: {max_norm: 1}
learning_rate: 0.002
weight_decay: 0.1
