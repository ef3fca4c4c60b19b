//! Makes replies to COMMAND INFO and COMMAND DOCS, for commands that no real server has.

use rolecall_sandbox::Reply;

fn words(text: &str) -> Vec<Reply> {
    text.split_whitespace().map(|word| Reply::BulkString(word.into())).collect()
}

/// Makes an item of COMMAND INFO.
pub fn info(name: &str, flags: &str, first_key: i64, subcommands: Vec<Reply>) -> Reply {
    let mut all = vec![
        Reply::BulkString(name.into()),
        Reply::Integer(-1),
        Reply::Array(words(flags)),
        Reply::Integer(first_key),
    ];
    all.resize(9, Reply::Null);
    all.push(Reply::Array(subcommands));
    Reply::Array(all)
}

/// Makes a map of COMMAND DOCS. An argument that ends in `?` is optional.
pub fn docs(arguments: &[&str]) -> Reply {
    let argument = |text: &&str| {
        let mut map = words(text.trim_end_matches('?'));
        if text.ends_with('?') {
            map.extend([Reply::BulkString("flags".into()), Reply::Array(words("optional"))]);
        }
        Reply::Array(map)
    };
    Reply::Array(vec![
        Reply::BulkString("arguments".into()),
        Reply::Array(arguments.iter().map(argument).collect()),
    ])
}
