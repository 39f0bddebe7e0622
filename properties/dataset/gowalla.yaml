# Gowalla check-ins from all over the world. Cho, Myers and Leskovec, KDD 2011.
download:
  urls:
    - https://snap.stanford.edu/data/loc-gowalla_totalCheckins.txt.gz
    - https://huggingface.co/datasets/Davidham3/loc-gowalla_totalCheckins/resolve/b150c4e69677f408b732c2412b7ce96f866e49b8/loc-gowalla_totalCheckins.txt.gz
  file: loc-gowalla_totalCheckins.txt.gz
  bytes: 105470044
  sha256: c1c3e19effba649b6c89aeab3c1f9459fad88cfdc2b460fc70fd54e295d83ea0
overlap: CountNet's shipped weights saw part of the worldwide Gowalla log (Houston and California) in training.
options:
  min_user_checkins: 20
  min_venue_checkins: 20
