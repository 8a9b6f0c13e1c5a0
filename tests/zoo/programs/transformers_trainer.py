"""Transformers' Trainer fits a classifier on padded batches, evaluates it, and loads the best."""

import _marks
import _text
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def main():
    tokenizer = _text.make_tokenizer()
    examples = [
        {**tokenizer(f"the {animal} {deed}"), "label": _text.ANIMALS.index(animal)}
        for animal, deed in _text.FACTS
    ]
    config = BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        num_labels=len(_text.ANIMALS),
    )
    arguments = TrainingArguments(
        "output",
        num_train_epochs=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        report_to="none",
        use_cpu=True,
    )
    trainer = Trainer(
        BertForSequenceClassification(config),
        arguments,
        train_dataset=examples,
        eval_dataset=examples[::3],
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    _marks.result("loss", trainer.train().training_loss)
    _marks.result("weights", trainer.model.state_dict())
    _marks.phase("trained")
    _marks.result("logits", trainer.predict(examples).predictions)
    _marks.phase("predicted")


set_seed(0)
main()
_marks.phase("dropped")
