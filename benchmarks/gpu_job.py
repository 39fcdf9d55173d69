"""The jobs of `real_gpu`. Each line on stdin asks for that many steps, and gets their seconds."""

import itertools
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

WORDS = 50_304


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.attend, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mix = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.attend(self.norms[0](x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mix(self.norms[1](x))


def language(layers, width, batch, length, is_sharded=False):
    blocks = [Block(width) for _ in range(layers)]
    model = nn.Sequential(nn.Embedding(WORDS, width), *blocks, nn.Linear(width, WORDS)).cuda()
    if is_sharded:
        for part in (*blocks, model):
            fully_shard(part)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

    def step():
        tokens = torch.randint(WORDS, (batch, length), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def tables(batch=8192, rows=1_000_000, width=128):
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.datasets.utils import Batch
    from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
    from torchrec.models.dlrm import DLRM, DLRMTrain

    names, device = [f"cat_{index}" for index in range(26)], torch.device("cuda", 0)
    configs = [
        EmbeddingBagConfig(rows // 10 ** (index % 4), width, name, feature_names=[name])
        for index, name in enumerate(names)
    ]
    sparse = EmbeddingBagCollection(configs, device=torch.device("meta"))
    dlrm = DLRM(sparse, 13, [512, 256, width], [1024, 1024, 512, 256, 1], dense_device=device)
    model = DistributedModelParallel(DLRMTrain(dlrm), device=device)
    optimizer = torch.optim.SGD([w for w in model.parameters() if w.requires_grad], lr=0.01)
    pipeline = TrainPipelineSparseDist(model, optimizer, device)

    def make_batch():
        ids = torch.cat([torch.randint(table.num_embeddings, (batch * 8,)) for table in configs])
        sparse = KeyedJaggedTensor(names, ids, lengths=torch.full((batch * len(names),), 8))
        return Batch(torch.randn(batch, 13), sparse, torch.randint(2, (batch,))).pin_memory()

    batches = itertools.cycle([make_batch() for _ in range(7)])
    return lambda: pipeline.progress(batches)


JOBS = {
    "ddp": lambda: language(12, 768, 12, 1024),
    "fsdp": lambda: language(12, 768, 12, 1024, is_sharded=True),
    "small": lambda: language(4, 256, 8, 128),
    "tables": tables,
}

torch.cuda.set_device(0)
dist.init_process_group("nccl")
step = JOBS[sys.argv[1]]()
for line in sys.stdin:
    began = time.perf_counter()
    for _ in range(int(line)):
        step()
    torch.cuda.synchronize()
    print("took", time.perf_counter() - began, torch.cuda.max_memory_allocated(), flush=True)
dist.destroy_process_group()
