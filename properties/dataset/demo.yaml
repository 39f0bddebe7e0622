# A simulated city, which requires no download.
simulate:
  users: 300
  venues: 400
  checkins: 20000
  seed: 2020
