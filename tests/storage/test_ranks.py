import pytest
import torch.distributed as dist
import torch.multiprocessing

from secateur.distributed import leave
from secateur.errors import SecateurError
from secateur.storage import check_writable, claim, resumable, write_folder


def take_part(rank, root):
    dist.init_process_group("gloo", init_method=(root / "store").as_uri(), rank=rank, world_size=2)
    with resumable(root / "out") as folder:
        claim(folder, {"seed": 0})
        assert folder.is_dir()
        dist.barrier()
        write_folder(root / "out", {"writer": str(rank)})
    with pytest.raises(SecateurError, match="--force"):
        check_writable(root / "out")
    leave()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_rank_0_writes_and_all_ranks_hear_a_refusal(tmp_path):
    torch.multiprocessing.start_processes(take_part, (tmp_path,), nprocs=2, start_method="fork")
    assert (tmp_path / "out" / "writer").read_text() == "0"
    assert not (tmp_path / "out.partial").exists()
