"""TRL tunes LoRA adapters on a Llama, by SFT and then by DPO. Each is merged into the weights."""

import _marks
import _text
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, LlamaConfig, set_seed
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

OPTIONS = {
    "output_dir": "output",
    "max_steps": 4,
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-2,
    "save_strategy": "no",
    "report_to": "none",
    "use_cpu": True,
    "bf16": False,
}


def save_base(tokenizer):
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=None,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained("base")


def tune(kind, arguments, source, target, tokenizer, rows):
    trainer = kind(
        model=AutoModelForCausalLM.from_pretrained(source),
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"),
    )
    _marks.result(f"{target} loss", trainer.train().training_loss)
    _marks.phase(target)
    trainer.model.merge_and_unload().save_pretrained(target)


def main():
    tokenizer = _text.make_tokenizer()
    save_base(tokenizer)
    texts = [{"text": f"the {animal} {deed}"} for animal, deed in _text.FACTS]
    tune(SFTTrainer, SFTConfig(**OPTIONS), "base", "supervised", tokenizer, texts)
    choices = [
        {"prompt": f"the {animal}", "chosen": f" {deed}", "rejected": " a the"}
        for animal, deed in _text.FACTS
    ]
    tune(DPOTrainer, DPOConfig(**OPTIONS), "supervised", "preferred", tokenizer, choices)
    model = AutoModelForCausalLM.from_pretrained("preferred")
    _marks.result("weights", model.state_dict())
    _marks.result("text", model.generate(torch.tensor([[3, 5]]), max_new_tokens=4, do_sample=True))
    _marks.phase("generated")


set_seed(0)
main()
_marks.phase("dropped")
