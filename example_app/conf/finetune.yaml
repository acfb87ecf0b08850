model: distilbert/distilgpt2  # a name on the Hugging Face Hub, or a folder
text: null  # a text file; by default the language reference that comes with Python
block_size: 128
held_out: 32  # blocks

trainer:  # any of TrainingArguments
  max_steps: 200
  learning_rate: 5e-5
  per_device_train_batch_size: 8
  save_strategy: "no"
