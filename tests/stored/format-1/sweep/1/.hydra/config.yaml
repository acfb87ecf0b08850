fails: true
