"""The speed baselines for photographs: DINOv2 in PyTorch and ONNX Runtime, with 1-NN search.

JPEGs decode at a reduced size while the network runs, attention is a fused kernel, and PyTorch
uses the faster of bfloat16 and float32. `nbrf bench photos --peer` times every execution mode, and
reports the fastest:

- CPU, for each runtime: batches that all cores share, or one single-threaded stream for each core.
- GPU: eager batches of 256, or CUDA graphs of the compiled network. JPEGs decode in threads, or in
  a DataLoader's worker processes.
"""

import copy
import itertools
import timeit
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from transformers import AutoModel

IMAGE_SIZE = 224
CPU_BATCH_SIZE, GRAPH_BATCH_SIZE, EAGER_BATCH_SIZE = 4, 64, 256
FILES_PER_WORKER_TASK = 8
type Inputs = Sequence[str] | np.ndarray  # paths, or uint8 images [count, size, size, 3]
EncodeFunction = Callable[[Tensor], Tensor]  # uint8 images [batch, size, size, 3] -> features
LoadFunction = Callable[[Sequence[str]], Iterable[Tensor]]  # paths -> uint8 images [size, size, 3]


def decode_image(source: str | np.ndarray) -> Tensor:
    """Return a uint8 image [size, size, 3], from a path or an array of that shape."""
    if isinstance(source, np.ndarray):
        return torch.from_numpy(source)
    with Image.open(source) as image:
        image.draft("RGB", (IMAGE_SIZE, IMAGE_SIZE))
        resized = image.convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(resized))


class Encoder(nn.Module):
    """Maps uint8 images [batch, size, size, 3] to L2-normalised class tokens [batch, width]."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406]))
        self.register_buffer("std", 255 * torch.tensor([0.229, 0.224, 0.225]))
        # Transformers would interpolate the position embeddings again in every call.
        embeddings = network.embeddings
        token_count = 1 + (IMAGE_SIZE // network.config.patch_size) ** 2
        tokens = torch.zeros(1, token_count, network.config.hidden_size)
        positions = embeddings.interpolate_pos_encoding(tokens, IMAGE_SIZE, IMAGE_SIZE).detach()
        embeddings.position_embeddings = nn.Parameter(positions)

    def forward(self, images: Tensor) -> Tensor:
        pixels = ((images.float() - self.mean) / self.std).permute(0, 3, 1, 2)
        tokens = self.network(pixels.to(self.network.dtype)).pooler_output
        return nn.functional.normalize(tokens.float())


class _ImageFileDataset(Dataset):
    def __getitem__(self, path: str) -> Tensor:
        return decode_image(path)


class Peer:
    """A nearest-neighbour classifier.

    Args:
        source: The checkpoint's name on the Hugging Face Hub, or its directory.
        revision: The checkpoint's commit on the Hub.
        device: "cpu" or "cuda".
        training_paths: The image files to search.
    """

    def __init__(
        self, source: str, revision: str, device: str, training_paths: Sequence[str]
    ) -> None:
        self.device, self.core_count = device, torch.get_num_threads()
        self.pool = ThreadPoolExecutor(self.core_count)
        network = AutoModel.from_pretrained(source, revision=revision)
        self.float32_encoder = Encoder(network).eval().requires_grad_(False).to(device)
        bfloat16_encoder = copy.deepcopy(self.float32_encoder)
        bfloat16_encoder.network.bfloat16()
        images = torch.stack(list(map(decode_image, training_paths))).to(device)
        self.training_features = self.float32_encoder(images)
        self.encoder = bfloat16_encoder
        if device == "cpu":
            encoders = (self.float32_encoder, bfloat16_encoder)
            self.encoder = min(encoders, key=partial(_measure_min_seconds, images[:2]))

    def make_predictors(self) -> dict[str, Callable[[Inputs], Tensor]]:
        """Return, for each execution mode, a function from inputs to neighbour indices [count]."""
        precision = str(self.encoder.network.dtype).removeprefix("torch.")
        predict_in_threads = partial(self._predict_batches, partial(self.pool.map, decode_image))
        if self.device == "cpu":
            start_session = self._export_onnx()
            return {
                f"pytorch batches {precision}": partial(
                    predict_in_threads, self.encoder, CPU_BATCH_SIZE
                ),
                f"pytorch streams {precision}": partial(self._predict_streams, self.encoder),
                "onnxruntime threads": partial(
                    predict_in_threads, start_session(self.core_count), 1
                ),
                "onnxruntime streams": partial(self._predict_streams, start_session(1)),
            }
        predict_in_processes = partial(self._predict_batches, self._make_process_loader())
        graphs = (self._capture_graphs(), GRAPH_BATCH_SIZE)
        return {
            "pytorch eager, threads": partial(predict_in_threads, self.encoder, EAGER_BATCH_SIZE),
            "pytorch compiled graph, threads": partial(predict_in_threads, *graphs),
            "pytorch compiled graph, processes": partial(predict_in_processes, *graphs),
        }

    def _find_nearest(self, encode: EncodeFunction, images: Sequence[Tensor]) -> Tensor:
        batch = torch.empty(
            (len(images), IMAGE_SIZE, IMAGE_SIZE, 3),
            dtype=torch.uint8,
            pin_memory=self.device == "cuda",
        )
        torch.stack(images, out=batch)
        with torch.inference_mode():
            features = encode(batch.to(self.device, non_blocking=True))
            return (features @ self.training_features.T).argmax(1)

    def _predict_batches(
        self, load: LoadFunction, encode: EncodeFunction, batch_size: int, inputs: Inputs
    ) -> Tensor:
        is_inline = isinstance(inputs, np.ndarray) or len(inputs) == 1
        images = map(decode_image, inputs) if is_inline else load(inputs)
        batches = itertools.batched(images, batch_size)
        return torch.cat([self._find_nearest(encode, batch) for batch in batches]).cpu()

    def _predict_streams(self, encode: EncodeFunction, inputs: Inputs) -> Tensor:
        try:
            with ThreadPoolExecutor(self.core_count, "", torch.set_num_threads, (1,)) as pool:
                indices = pool.map(lambda x: self._find_nearest(encode, [decode_image(x)]), inputs)
                return torch.cat(list(indices))
        finally:
            torch.set_num_threads(self.core_count)

    def _make_process_loader(self) -> LoadFunction:
        tasks: list[Sequence[str]] = []
        loader = DataLoader(
            _ImageFileDataset(),
            batch_sampler=tasks,
            num_workers=self.core_count,
            persistent_workers=True,
            multiprocessing_context="fork",
        )

        def load(paths: Sequence[str]) -> Iterator[Tensor]:
            tasks[:] = itertools.batched(paths, FILES_PER_WORKER_TASK)
            return itertools.chain.from_iterable(loader)

        return load

    def _capture_graphs(self) -> EncodeFunction:
        """Capture CUDA graphs: of the compiled network for a batch, and eager for 1 image."""
        compiled = torch.compile(self.encoder, mode="reduce-overhead", dynamic=False)
        example = torch.zeros((1, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=torch.uint8, device=self.device)
        single_image_graph = torch.cuda.make_graphed_callables(
            lambda x: self.encoder(x), (example,)
        )

        def encode(images: Tensor) -> Tensor:
            if len(images) == 1:
                return single_image_graph(images)
            padding = (0, 0) * 3 + (0, GRAPH_BATCH_SIZE - len(images))
            return compiled(nn.functional.pad(images, padding))[: len(images)]

        return encode

    def _export_onnx(self) -> Callable[[int], EncodeFunction]:
        """Return a function from a thread count to the float32 encoder in ONNX Runtime."""
        import onnxruntime

        example = torch.zeros((1, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=torch.uint8)
        program = torch.onnx.export(self.float32_encoder, (example,), verbose=False)
        serialized_model = program.model_proto.SerializeToString()

        def start_session(thread_count: int) -> EncodeFunction:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = thread_count
            session = onnxruntime.InferenceSession(serialized_model, options)
            return lambda x: torch.from_numpy(session.run(None, {"images": x.numpy()})[0])

        return start_session


def _measure_min_seconds(images: Tensor, encode: EncodeFunction) -> float:
    return min(timeit.repeat(lambda: encode(images), number=1, repeat=3))
