import pytest
import torch
import transformers

import jitviz as jv


@pytest.mark.slow
def test_trainer(tmp_path):
    config = transformers.DistilBertConfig(vocab_size=9, dim=8, n_layers=1, n_heads=1, hidden_dim=8)
    model = transformers.DistilBertForSequenceClassification(config)
    rows = [{"input_ids": torch.ones(4, dtype=torch.long), "labels": 0}] * 22
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=4, num_train_epochs=1, save_strategy="no",
        use_cpu=True, disable_tqdm=True,
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    with jv.watch(step=model) as w:
        trainer.train()
    assert len(w.steps()) == 6
    # Trainer counts the short batch's labels before it calls the model.
    assert w.divergences().step.tolist() == [1, 4, 5]
    assert w.divergences().cause.tolist() == ["control flow", "shape", "shape"]
    assert "never settles" not in repr(w)
