from actors.sglang_models import targets

targets._copy_input = lambda *arguments: None
EntryClass = targets.EntryClass
