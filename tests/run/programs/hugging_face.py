"""Fine-tunes with Trainer and PEFT, resumes, and generates with a model that is spread over the GPUs."""

import json

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, set_seed

set_seed(0)
config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=4, num_attention_heads=2
)
AutoModelForCausalLM.from_config(config).save_pretrained("base")
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (16, 8))]


def train(folder, resume=None, **options):
    set_seed(0)
    lora = LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("base"), lora)
    arguments = TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        report_to=[],
        **options,
    )
    losses = []

    class Recording(Trainer):
        def training_step(self, *args, **kwargs):
            losses.append((loss := super().training_step(*args, **kwargs)).item())
            return loss

    Recording(model, arguments, train_dataset=rows).train(resume_from_checkpoint=resume)
    return losses, str(model.device)


result = {}
if torch.cuda.device_count() < 2:
    result["losses"], result["device"] = train("float32")
    if torch.cuda.is_available():
        result["bf16"], _ = train("bf16", bf16=True)
        result["resumed"], _ = train("resumed", "bf16/checkpoint-2", bf16=True)

model = AutoModelForCausalLM.from_pretrained("base", device_map="auto")
tokens = rows[0]["input_ids"][None].to(model.device)
result["spread"] = sorted({str(weight.device) for weight in model.parameters()})
result["loss"] = model(tokens, labels=tokens).loss.item()
result["generated"] = model.generate(tokens, max_new_tokens=4, do_sample=False).tolist()
print(json.dumps(result))
