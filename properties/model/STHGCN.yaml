embedding_size: 16      # size of each of a visit's five embeddings
own_trajectories: 16    # the user's most recent trajectories
other_trajectories: 8   # the most similar trajectories of other users
dropout_prob: 0.2
negatives: 768          # with fewer negatives, accuracy is well below that of a full softmax
loss_type: CE
train_batch_size: 800
learning_rate: 0.01
weight_decay: 0.1
epochs: 60  # the best trial of the search was still improving at epoch 30
