# STGCAN's training recipe as the paper and its script state it.
learning_rate: 0.03
loss_type: BCE
negatives: 10
learner: adam
weight_decay: 0.0
weight_averaging: 0.0
user_dropout: 0.0
venue_dropout: 0.0
dropout_prob: 0.2
neighbour_time: checkin
neighbour_venue: latest
