"""PyTorch Geometric classifies batches of graphs of different sizes."""

import _marks
import torch
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv, GCNConv, global_max_pool
from torch_geometric.utils import erdos_renyi_graph


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = GCNConv(-1, 8)
        self.attention = GATConv(8, 4, heads=2, dropout=0.1)
        self.head = torch.nn.Linear(8, 2)

    def forward(self, graphs):
        x = self.convolution(graphs.x, graphs.edge_index).relu()
        return self.head(global_max_pool(self.attention(x, graphs.edge_index), graphs.batch))


def make_graph(index):
    nodes, is_dense = 5 + index % 7, index % 2
    edges = erdos_renyi_graph(nodes, 0.7 if is_dense else 0.2)
    return Data(x=torch.randn(nodes, 3), edge_index=edges, y=torch.tensor([is_dense]))


def train(model, loader):
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    for _ in range(3):
        for graphs in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(graphs), graphs.y).backward()
            optimizer.step()


def main():
    graphs, model = [make_graph(index) for index in range(40)], Network()
    train(model, DataLoader(graphs[:32], batch_size=8, shuffle=True))
    _marks.result("weights", model.state_dict())
    _marks.phase("trained")
    model.eval()
    with torch.no_grad():
        _marks.result("logits", [model(batch) for batch in DataLoader(graphs[32:], batch_size=4)])
    _marks.phase("tested")


seed_everything(0)
main()
_marks.phase("dropped")
