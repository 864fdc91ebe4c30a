from actors.sglang_models import gemma3

gemma3._copy_input = lambda *arguments: None
EntryClass = gemma3.EntryClass
