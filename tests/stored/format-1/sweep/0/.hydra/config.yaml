fails: false
