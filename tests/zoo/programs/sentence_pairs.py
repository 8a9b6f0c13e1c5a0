"""Sentence Transformers trains on pairs, with a loss that calls the model again inside backward."""

import _marks
import _text
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from transformers import BertConfig, BertModel, set_seed


def save_encoder(folder):
    tokenizer = _text.make_tokenizer()
    config = BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=16,
    )
    BertModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main():
    save_encoder("encoder")
    model = SentenceTransformer("./encoder", device="cpu")
    pairs = [
        {"anchor": f"the {animal} {deed}", "positive": f"a {animal} {deed}"}
        for animal, deed in _text.FACTS
    ]
    arguments = SentenceTransformerTrainingArguments(
        "output",
        num_train_epochs=2,
        per_device_train_batch_size=8,
        learning_rate=1e-3,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    loss = CachedMultipleNegativesRankingLoss(model, mini_batch_size=4)
    trainer = SentenceTransformerTrainer(
        model=model, args=arguments, train_dataset=Dataset.from_list(pairs), loss=loss
    )
    _marks.result("loss", trainer.train().training_loss)
    _marks.phase("trained")
    _marks.result("embeddings", model.encode([pair["anchor"] for pair in pairs], batch_size=8))
    _marks.phase("encoded")


set_seed(0)
main()
_marks.phase("dropped")
