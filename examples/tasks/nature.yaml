# A made-up task for lm-evaluation-harness. Run it from the repository's root.
task: nature
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/tasks/nature.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: label
metric_list:
  - metric: acc
