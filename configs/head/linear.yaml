# @package task.head
# One matrix, as for a large encoder that is fine-tuned whole.
layers: []
