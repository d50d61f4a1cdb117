//! What can be checked by reading.

mod on_server {
    use std::fs;

    use integration::{Process, Vm, files, hartbreak, json};

    use crate::page::Page;

    #[test]
    fn every_link_leads_to_a_file_and_its_heading() {
        let mut broken = Vec::new();
        for page in Page::all() {
            for (path, anchor) in page.own_links() {
                let path = path.to_str().unwrap();
                let has = |anchor: &str| Page::read(path).anchors.iter().any(|a| a == anchor);
                if !fs::exists(files::source(path)).unwrap() || !anchor.is_none_or(has) {
                    broken.push(format!("{}: {path} {}", page.name, anchor.unwrap_or("")));
                }
            }
        }
        assert!(broken.is_empty(), "{broken:#?}");
    }

    /// Whether `name` stands in `text`, and not only as a part of a longer one.
    fn names(text: &str, name: &str) -> bool {
        let mut words = text.split(|c: char| !c.is_alphanumeric() && !"-_".contains(c));
        words.any(|word| word == name)
    }

    /// The subcommands and long options of `hartbreak PATH` and all below it, as `-h` lists them.
    fn listed(path: &[&str]) -> Vec<String> {
        let help = Process::run(hartbreak(path).arg("-h")).success().stdout;
        let section = |title| {
            let lines = help.lines().skip_while(move |line| *line != title).skip(1);
            lines.take_while(|line| !line.is_empty())
        };
        let options = help.lines().filter(|line| line.trim().starts_with('-'));
        let options = options.filter_map(|line| line.split(' ').find(|w| w.starts_with("--")));
        let mut found: Vec<_> = options.map(String::from).collect();
        let commands = section("Commands:").filter_map(|line| line.split_whitespace().next());
        for command in commands.filter(|&command| command != "help") {
            found.push(command.into());
            found.extend(listed(&[path, &[command]].concat()));
        }
        found
    }

    /// An option may be left to a page that it links to.
    #[test]
    fn the_command_lines_page_names_every_command_and_option() {
        let page = Page::read("docs/cli.md");
        let linked = page.own_links().map(|(path, _)| path.display().to_string());
        let linked: String = linked.map(|path| Page::read(&path).text).collect();
        let mut missing = listed(&[]);
        assert!(missing.contains(&"install".into()) && missing.contains(&"--cpus".into()));
        missing.retain(|name| !names(&page.text, name));
        missing.retain(|name| !(name.starts_with("--") && names(&linked, name)));
        assert!(missing.is_empty(), "{missing:?}");
    }

    #[test]
    fn the_control_sockets_page_names_every_command() {
        let page = Page::read("docs/qmp.md");
        let mut vm = Vm::start(&["--paused"]);
        let commands = vm.qmp().call("query-commands", json!({}));
        let commands = commands.as_array().unwrap().iter();
        let mut missing: Vec<_> = commands.map(|c| c["name"].as_str().unwrap()).collect();
        assert!(missing.contains(&"inject-sse"));
        missing.retain(|name| !page.text.contains(&format!("`{name}`")));
        assert!(missing.is_empty(), "{missing:?}");
    }
}
